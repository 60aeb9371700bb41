"""The public functions, one for each command. Each defers its slow imports until it is called."""

from greenroom.api.evaluation import evaluate, play
from greenroom.api.inspection import inspect, report
from greenroom.api.learning import learn, serve
from greenroom.api.models import load
from greenroom.api.reproduction import reproduce
from greenroom.api.training import train
from greenroom.api.tuning import auto

__all__ = ["auto", "evaluate", "inspect", "learn", "load", "play", "report", "reproduce", "serve", "train"]
