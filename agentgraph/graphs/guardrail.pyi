from graphs.guardrail import *
