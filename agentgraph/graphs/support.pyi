from graphs.support import *
