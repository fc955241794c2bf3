"""Chooses the identities with which a bucket is tried, from the options and from each cloud's usual places."""

from __future__ import annotations

import contextlib
import json
import os
import re
import shutil
from collections.abc import Mapping
from datetime import timedelta
from pathlib import Path
from typing import Any

from batchwell.io.remote.client import Failed, Failure, in_safe_words, library

CLOUDS = {"s3": "aws", "s3a": "aws", "gs": "google", "gcs": "google", "az": "azure", "abfs": "azure", "abfss": "azure"}
# These are the spellings of s3fs, which people know from pandas.
_S3FS_NAMES = {"key": "access_key_id", "secret": "secret_access_key", "session_token": "token", "region_name": "region"}
_GIVES_IDENTITY = re.compile("key|secret|token|service_account|credential|client_id|role_arn|skip_signature|use_[ae]")
_IDENTITY_VARIABLES = {
    "aws": "AWS_(ACCESS_KEY_ID|WEB_IDENTITY_TOKEN_FILE|SKIP_SIGNATURE)",
    "google": "(GOOGLE_)?(SERVICE_ACCOUNT.*|APPLICATION_CREDENTIALS)|GOOGLE_(BEARER_TOKEN|SKIP_SIGNATURE)",
    "azure": "AZURE_(STORAGE_)?(.*_KEY|.*TOKEN.*|CLIENT_.*|USE_.*|SKIP_SIGNATURE)",
}
_ENDPOINT_VARIABLES = {
    "aws": ("AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL", "AWS_ENDPOINT"),
    "google": ("GOOGLE_BASE_URL",),
    "azure": ("AZURE_STORAGE_ENDPOINT", "AZURE_ENDPOINT"),
}
# obstore asks for keys again five minutes before their end. So botocore, which renews them, is asked each second.
_KEYS_LAST = timedelta(minutes=5, seconds=1)


def endpoint_of(url: str, options: Mapping[str, Any]) -> str | None:
    """Return the server that stands in for a cloud's own, if the options or the environment name one."""
    given = (value for name, value in options.items() if re.search("(?<!_metadata_)(?<!msi_)endpoint|base_url", name))
    variables = _ENDPOINT_VARIABLES.get(CLOUDS.get(url.partition(":")[0], ""), ())
    return next(filter(None, [*given, *map(os.environ.get, variables)]), None)


def _has_file(variable: str, usual: str) -> bool:
    return os.path.isfile(os.path.expanduser(os.environ.get(variable) or usual))


def _in_obstores_words(cloud: str, given: Mapping[str, Any]) -> dict[str, Any]:
    options = {name.lower(): value for name, value in {**given, **(given.get("config") or {})}.items()}
    options |= options.pop("client_kwargs", None) or {}
    if options.pop("anon", False) or options.get("token") == "anon":
        options = {**options, "skip_signature": True, "token": None}
    # A key that was read from a file often ends with a newline.
    options = {
        name: str(value).strip() if type(value) in (int, float, str) else value for name, value in options.items()
    }
    options = {name: value for name, value in options.items() if value is not None and name != "config"}
    return _above_the_environment(options) if cloud == "aws" else options


def _above_the_environment(given: Mapping[str, Any]) -> dict[str, Any]:
    """Restate S3's options so that they win. obstore starts from all `AWS_*` variables, and would mix the two."""
    options = {name.removeprefix("aws_"): value for name, value in given.items()}
    options = {_S3FS_NAMES.get(name, name): value for name, value in options.items()}
    if endpoints := [options.pop(name) for name in ("endpoint_url_s3", "endpoint_url", "endpoint") if name in options]:
        options["aws_endpoint_url_s3"] = endpoints[0]
    if {"access_key_id", "secret_access_key"} <= options.keys():
        keys = {name: options.pop(name, None) for name in ("access_key_id", "secret_access_key", "token")}
        options = {"credential_provider": _Keys(keys, expires_at=None), "skip_signature": False, **options}
    return options


class _Keys(dict[str, Any]):
    """A provider of fixed keys."""

    def __call__(self) -> dict[str, Any]:
        return dict(self)


def s3_client(origin: str, options: Mapping[str, Any]) -> Any:
    """Return a client of boto3 that is set up as obstore is by these options."""
    keys = options["credential_provider"]() if "credential_provider" in options else {}
    signing = {"signature_version": library("botocore").UNSIGNED} if options.get("skip_signature") else {}
    session = library("boto3").Session(*map(keys.get, ("access_key_id", "secret_access_key", "token")))
    config = library("botocore.config").Config(region_name=options.get("region"), **signing)
    return session.client("s3", endpoint_url=endpoint_of(origin, options), config=config)


def _of_profile(origin: str, options: dict[str, Any], profile: str | None) -> dict[str, Any]:
    """Return the options with what botocore finds: a profile, with its roles and single sign-on, or a container."""
    boto3, provider = library("boto3"), library("obstore.auth.boto3").Boto3CredentialProvider
    try:
        session = boto3.Session(profile_name=profile)
        endpoint = session._session.get_scoped_config().get("endpoint_url")  # noqa: SLF001
        credentials = session.get_credentials()
        # An expired login fails here, with its own advice.
        credentials = credentials and credentials.get_frozen_credentials()
    except Exception as error:
        cause = in_safe_words(error, options)
    else:
        own = {"credential_provider": provider(session, ttl=_KEYS_LAST)} if credentials else {"skip_signature": True}
        if session.region_name and not any("region" in name for name in options) and "AWS_REGION" not in os.environ:
            own["region"] = session.region_name
        # obstore would otherwise let the provider's region count beside the one given.
        getattr(own.get("credential_provider"), "config", {}).clear()
        return options | own | ({"endpoint": endpoint} if endpoint and not endpoint_of(origin, options) else {})
    raise Failed(Failure.OTHER, f"the AWS profile cannot be used: {cause}. Check it with `aws sts get-caller-identity`")


def _google_login() -> str | None:
    """Return the kind of Google's application default credentials, if there are any."""
    usual = Path(os.environ.get("APPDATA") or "~/.config", "gcloud", "application_default_credentials.json")
    with contextlib.suppress(OSError, ValueError, LookupError):
        path = Path(os.environ.get("GOOGLE_APPLICATION_CREDENTIALS") or usual).expanduser()
        return str(json.loads(path.read_bytes())["type"])
    return None


def _of_google_auth(options: dict[str, Any]) -> dict[str, Any]:
    """Return the options with a federated or impersonating login, which only Google's own library follows."""
    try:
        google_auth = library("google.auth")
        login, _ = google_auth.default(["https://www.googleapis.com/auth/devstorage.read_only"])
        return options | {"credential_provider": library("obstore.auth.google").GoogleCredentialProvider(login)}
    except Exception as error:
        cause = in_safe_words(error, options)
    raise Failed(
        Failure.OTHER,
        f"the login of gcloud cannot be used: {cause}. Log in again or, for a public bucket, pass "
        "storage_options={'skip_signature': True}",
    )


def identities(origin: str, given: Mapping[str, Any]) -> list[dict[str, Any]]:
    """Return the options for obstore that are to be tried in turn, for as long as access is denied.

    Where no credentials are set, a bucket is first taken to be public. Asking for the machine's identity takes seconds
    where there is none.
    """
    cloud = CLOUDS[origin.partition(":")[0]]
    options = _in_obstores_words(cloud, given)
    profile = options.pop("profile", None) if cloud == "aws" else None
    # With any provider, obstore leaves gcloud's login unread. It would refuse some kinds even for unsigned requests.
    unsigned = {"skip_signature": True} | ({"credential_provider": _Keys()} if cloud == "google" else {})
    public = options | unsigned
    if any(_GIVES_IDENTITY.search(name) for name in options):
        return [public if options.get("skip_signature") is True else options]
    if cloud == "google" and _google_login() not in (None, "service_account", "authorized_user"):
        return [_of_google_auth(options)]
    if not profile and any(re.fullmatch(_IDENTITY_VARIABLES[cloud], name) for name in os.environ):
        return [options]
    if cloud == "aws":
        files = (
            _has_file("AWS_SHARED_CREDENTIALS_FILE", "~/.aws/credentials"),
            _has_file("AWS_CONFIG_FILE", "~/.aws/config"),
        )
        if profile or any(files) or any(re.match("AWS_(PROFILE$|CONTAINER_CREDENTIALS_)", name) for name in os.environ):
            return [_of_profile(origin, options, profile)]
        return [public] if os.environ.get("AWS_EC2_METADATA_DISABLED", "").lower() == "true" else [public, options]
    if cloud == "google":
        return [options] if _google_login() else [public, options]
    has_login = bool(shutil.which("az")) and os.path.isdir(
        os.environ.get("AZURE_CONFIG_DIR") or os.path.expanduser("~/.azure")
    )
    return [public, *[options | {"use_azure_cli": True}] * has_login, options]
