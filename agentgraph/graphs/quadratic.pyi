from graphs.quadratic import *
