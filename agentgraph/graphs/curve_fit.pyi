from graphs.curve_fit import *
