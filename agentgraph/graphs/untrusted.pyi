from graphs.untrusted import *
