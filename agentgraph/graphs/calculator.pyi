from graphs.calculator import *
