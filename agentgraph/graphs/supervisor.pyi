from graphs.supervisor import *
