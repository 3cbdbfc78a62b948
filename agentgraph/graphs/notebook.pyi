from graphs.notebook import *
