from graphs.order import *
