from graphs.map_reduce import *
