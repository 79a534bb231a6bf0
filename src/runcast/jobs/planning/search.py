"""Goes once `views/pages/plan_page.py` draws `Plan.tradeoff`."""

from runcast.jobs.planning import candidate
from runcast.jobs.planning.evaluating import Evaluator
from runcast.jobs.prediction.result import Prediction

Candidate = candidate.Candidate[Prediction]
Search = Evaluator
