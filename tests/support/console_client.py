"""A client for the console's routes that needs neither a browser nor a daemon."""

import html
import re

from fastapi import FastAPI
from fastapi.testclient import TestClient

from cxrd.storage.database.audit_log import Actor
from cxrd.web import console
from cxrd.web.dependencies import Services, get_actor, get_services

DEFAULT_READER = Actor("ann", "192.0.2.7")


class ConsoleClient(TestClient):
    """Serves the console from `database` to `reader`. There are no workers, so no drafts and no previews."""

    def __init__(self, config, database, reader=DEFAULT_READER):
        self.notification_count = 0
        services = Services(config, database, self._count_notification, draft_queue=None, preview_queue=None)
        app = FastAPI()
        app.include_router(console.router)
        app.dependency_overrides = {get_services: lambda: services, get_actor: lambda: reader}
        super().__init__(app)

    def get_text(self, path):
        """Return the page's text, without tags and with single spaces."""
        page = self.get(path).raise_for_status().text
        return " ".join(html.unescape(re.sub("<[^>]*>", "", page)).split())

    def list_worklist_rows(self, path="/"):
        """Return each row's first result badge, and the numeric part of its accession number."""
        page = self.get(path).raise_for_status().text
        rows = re.findall(r'class="result-badge [\w-]+">([^<]*).*?ACC0*(\d+)', page, re.S)
        return [(badge, int(number)) for badge, number in rows]

    def load_label_form(self, study_id, form_id="label-form"):
        """Load the study's page, and return a function that submits a label form as it was at that time."""
        page = self.get(f"/console/studies/{study_id}").text
        ((action, form),) = re.findall(rf'id="{form_id}" method="post" action="([^"]*)(.*?)</form>', page, re.S)
        hidden_fields = dict(re.findall(r'type="hidden" name="(\w+)" value="([^"]*)', form))

        def submit_form(verdict, **overrides):
            return self.post(action, data=hidden_fields | {"verdict": verdict} | overrides)

        return submit_form

    def submit_label(self, study_id, verdict):
        self.load_label_form(study_id)(verdict).raise_for_status()

    def _count_notification(self):
        self.notification_count += 1
