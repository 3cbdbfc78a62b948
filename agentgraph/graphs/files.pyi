from graphs.files import *
