"""The front page, which asks what the visitor wants to know."""

from fastapi import APIRouter, Request, Response

from runcast.views.report import Report
from runcast.web.question_forms import BY_PURPOSE, WITH_EVERY_OPTION
from runcast.web.rendering import respond

router = APIRouter()


@router.get("/")
def front_page(request: Request) -> Response:
    about = "runcast predicts a model's time, memory and cost on hardware that you do not have."
    report = Report(title="What do you want to know?", subtitle=about)
    return respond(request, report, template="front.html", purposes=BY_PURPOSE, others=WITH_EVERY_OPTION)
