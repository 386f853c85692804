"""The console: server-rendered pages on which a reader reviews studies, drafts impressions and labels films."""

from fastapi import APIRouter

from cxrd.web.console import agreement, corrections, draft, films, health, labels, study, templating, worklist

__all__ = ["router"]

router = APIRouter(include_in_schema=False)
for _module in (worklist, study, films, labels, corrections, draft, agreement, health, templating):
    router.include_router(_module.router)
