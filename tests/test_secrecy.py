import html
import json
from urllib.parse import quote, quote_plus

import pytest

from loadgen.plan import Connection, Load, Plan, Service
from loadgen.secrecy import body_without_secrets, url_without_secrets

SECRET = "s3/cr+et<0123456789"
PLANS = {
    "bearer": Plan("m", connection=Connection(headers={"authorization": f"Bearer {SECRET}"})),
    "first cookie": Plan("m", connection=Connection(headers={"cookie": f"id={SECRET}; theme=dark"})),
    "quoted cookie": Plan("m", connection=Connection(headers={"cookie": f'a=b;id="{SECRET}";c=d'})),
    "encoded cookie": Plan("m", connection=Connection(headers={"cookie": f"id={quote(SECRET, '')}"})),
    "signature": Plan("m", connection=Connection(headers={"authorization": f"AWS4 Id=a,Signature={SECRET}"})),
    "query": Plan("m", service=Service("openai", path=f"v1/completions?a=1&key={quote(SECRET, '')}&b=2")),
    "bare query": Plan("m", service=Service("openai", path=f"v1/completions?{SECRET}")),
    "ray password": Plan("m", load=Load(ray_address=f"ray://me:{quote(SECRET, '')}@head:10001")),
    "ray query": Plan("m", load=Load(ray_address=f"ray://head:10001?token={SECRET}")),
}


@pytest.mark.parametrize("plan", PLANS.values(), ids=PLANS)
def test_a_secret_is_hidden_however_it_is_echoed_and_is_not_saved(plan):
    in_json = json.dumps(SECRET)[1:-1].replace("/", "\\/")
    for echo in (SECRET, SECRET[:14], quote(SECRET, ""), quote_plus(SECRET), html.escape(SECRET), in_json):
        assert plan.hide(f"bad key {echo}, try again") == "bad key (hidden), try again"
    assert "0123456789" not in json.dumps(plan.without_secrets(), default=vars)


def test_short_values_and_the_names_of_cookies_stay():
    assert PLANS["first cookie"].hide("the theme is dark") == "the theme is dark"


@pytest.mark.parametrize(
    ("url", "shown"),
    [
        ("v1/completions", "v1/completions"),
        ("v1/completions?key=a@b", "v1/completions?(hidden)"),
        ("https://me:pw@a/x,me:pw@b", "https://(hidden)@a/x,(hidden)@b"),
    ],
)
def test_a_url_is_shown_without_its_credentials_and_query(url, shown):
    assert url_without_secrets(url) == url_without_secrets(shown) == shown


def test_a_number_is_a_secret_only_under_a_credentials_own_name():
    body = '{"api_key": 12345678, "auth": {"pin": 1234}, "key_id": "abc", "thinking_token_budget": 512}'
    kept = '{"api_key": "(hidden)", "auth": {"pin": "(hidden)"}, "key_id": "(hidden)", "thinking_token_budget": 512}'
    assert body_without_secrets(body) == kept
