"""Ways into a served peer's console."""

import re
from contextlib import closing

import httpx

from tests.support.json_callers import JsonCaller


def link_for(token):
    with closing(JsonCaller(token)) as caller:
        path = caller.send("POST", "/console/links").json["path"]
        return caller.token["url"].replace("https:", "http:") + path


class ConsoleClient(httpx.Client):
    """Signed in, with no browser. Give it a page's bare name."""

    def __init__(self, token):
        super().__init__(follow_redirects=True, trust_env=False, timeout=60)
        self.base_url = self.get(link_for(token)).url.join(".")

    def submit(self, page, form_page, /, **values):
        key = re.search(r'name="form_key" value="(.*?)"', self.get(form_page).text)[1]
        return self.post(page, data={"form_key": key, **values})
