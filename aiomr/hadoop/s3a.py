"""Translates the `fs.s3a.*` properties that say how to reach S3 into options for s3fs."""

from __future__ import annotations

import re
from typing import Any

from aiomr.hadoop.properties import Properties

_CREDENTIALS = {"access.key": "key", "secret.key": "secret", "session.token": "token"}
_SECRET = re.compile(r"fs\.s3[an]?\..*(key|token|password|keyid)", re.IGNORECASE)


def is_secret(name: str) -> bool:
    return bool(_SECRET.fullmatch(name))


def storage_options(properties: Properties) -> dict[str, Any]:
    """Return the options under the name of their scheme, so that no other file system gets them."""

    def given(name: str) -> str:
        return properties[f"fs.s3a.{name}"].strip()

    options: dict[str, Any] = {option: given(name) for name, option in _CREDENTIALS.items() if given(name)}
    if endpoint := given("endpoint"):
        scheme = "http" if given("connection.ssl.enabled").lower() == "false" else "https"
        options["endpoint_url"] = endpoint if "://" in endpoint else f"{scheme}://{endpoint}"
    if region := given("endpoint.region"):
        options["client_kwargs"] = {"region_name": region}
    if given("path.style.access").lower() == "true":
        options["config_kwargs"] = {"s3": {"addressing_style": "path"}}
    if given("aws.credentials.provider").endswith(".AnonymousAWSCredentialsProvider") and "key" not in options:
        options["anon"] = True
    return {"s3": options}
