from graphs.memory import *
