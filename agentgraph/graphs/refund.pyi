from graphs.refund import *
