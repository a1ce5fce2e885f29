"""Learning routes from examples, and measuring how well they are chosen."""

from rath.routing.classifier import Classifier, Guess
from rath.routing.evaluation import Predictor, Selector, aevaluate, evaluate
from rath.routing.examples import Example
from rath.routing.examples.file import read_examples
from rath.routing.report import Confusion, CoveragePoint, Report, Result, RouteScore

__all__ = [
    "Classifier",
    "Confusion",
    "CoveragePoint",
    "Example",
    "Guess",
    "Predictor",
    "Report",
    "Result",
    "RouteScore",
    "Selector",
    "aevaluate",
    "evaluate",
    "read_examples",
]
