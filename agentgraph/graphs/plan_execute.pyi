from graphs.plan_execute import *
