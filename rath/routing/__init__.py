"""Learning routes from examples, and measuring how well they are chosen."""

from rath.routing.classifier import Classifier, Guess
from rath.routing.evaluation import Predictor, Selector, aevaluate, evaluate
from rath.routing.evaluation.cases import Conversation, read_conversations
from rath.routing.examples import Example
from rath.routing.examples.file import read_examples
from rath.routing.report import (
    Change,
    Comparison,
    Confusion,
    CoveragePoint,
    Report,
    Result,
    RouteScore,
)
from rath.routing.traffic import TrafficExample

__all__ = [
    "Change",
    "Classifier",
    "Comparison",
    "Confusion",
    "Conversation",
    "CoveragePoint",
    "Example",
    "Guess",
    "Predictor",
    "Report",
    "Result",
    "RouteScore",
    "Selector",
    "TrafficExample",
    "aevaluate",
    "evaluate",
    "read_conversations",
    "read_examples",
]
