from graphs.reflection import *
