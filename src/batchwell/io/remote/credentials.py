"""Chooses the identities with which a bucket is tried. obstore, botocore and google-auth fetch and renew the keys."""

from __future__ import annotations

import contextlib
import json
import os
import re
import shutil
from datetime import timedelta
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

from batchwell.errors import DataError
from batchwell.io.remote.client import library, redacted

# The arguments of an obstore store.
Options: TypeAlias = dict[str, Any]

CLOUDS = {"s3": "aws", "s3a": "aws", "gs": "google", "gcs": "google", "az": "azure", "abfs": "azure", "abfss": "azure"}
# People know these spellings from pandas.
_S3FS_NAMES = {"key": "access_key_id", "secret": "secret_access_key", "session_token": "token", "region_name": "region"}
_GIVES_IDENTITY = re.compile("key|secret|token|service_account|credential|client_id|role_arn|skip_signature|use_[ae]")
_ENDPOINT_VARIABLES = {
    "aws": ("AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL", "AWS_ENDPOINT"),
    "google": ("GOOGLE_BASE_URL",),
    "azure": ("AZURE_STORAGE_ENDPOINT", "AZURE_ENDPOINT"),
}
# obstore asks for keys again five minutes before their end. So botocore, which renews them, is asked each second.
_KEYS_LAST = timedelta(minutes=5, seconds=1)
_UNSIGNED = {"skip_signature": True}
# With any provider, obstore leaves gcloud's login unread. It would refuse some kinds even for unsigned requests.
_UNSIGNED_GOOGLE = {"skip_signature": True, "credential_provider": dict}


class _FixedKeys(NamedTuple):
    """A provider of keys for S3 that are never renewed."""

    access_key_id: str
    secret_access_key: str
    token: str | None

    def __call__(self) -> Options:
        return self._asdict() | {"expires_at": None}


def has_loose_secret(options: Options) -> bool:
    """Tell whether requests may have a secret outside the header Authorization, which alone stays with its host."""
    if "default_headers" in (options.get("client_options") or {}):
        return True
    if options.get("skip_signature"):
        return False
    if provider := options.get("credential_provider"):
        return not isinstance(provider, _FixedKeys) or bool(provider.token)
    return any("sas_" in name for name in options) or _has_variable("AWS_SESSION_TOKEN|AZURE_STORAGE_SAS_.*")


def identities(origin: str, storage_options: Options) -> list[Options]:
    """Return the options for obstore that are to be tried in turn, for as long as access is denied.

    Where no credentials are set, a bucket is first taken to be public. Asking for the machine's identity takes seconds
    where there is none.
    """
    cloud = CLOUDS[origin.partition(":")[0]]
    options = _flattened(storage_options)
    if cloud == "aws":
        options = _above_the_environment(options)
    if any(_GIVES_IDENTITY.search(name) for name in options):
        options.pop("profile", None)
        return [options | _UNSIGNED_GOOGLE if cloud == "google" and options.get("skip_signature") is True else options]
    if cloud == "aws":
        return _aws_identities(origin, options)
    return _google_identities(options) if cloud == "google" else _azure_identities(options)


def endpoint_of(origin: str, options: Options) -> str | None:
    """Return the server that stands in for a cloud's own, if the options or the environment name one."""
    given = (value for name, value in options.items() if re.search("(?<!_metadata_)(?<!msi_)endpoint|base_url", name))
    variables = _ENDPOINT_VARIABLES[CLOUDS[origin.partition(":")[0]]]
    return next(filter(None, [*given, *map(os.environ.get, variables)]), None)


def boto3_client(origin: str, options: Options) -> Any:
    """Return a client of S3 that is set up as obstore is by these options."""
    keys = options["credential_provider"]() if "credential_provider" in options else {}
    signing = {"signature_version": library("botocore").UNSIGNED} if options.get("skip_signature") else {}
    config = library("botocore.config").Config(region_name=options.get("region"), **signing)
    session = library("boto3").Session(*map(keys.get, _FixedKeys._fields))
    return session.client("s3", endpoint_url=endpoint_of(origin, options), config=config)


def _has_variable(pattern: str) -> bool:
    return any(re.fullmatch(pattern, name) for name in os.environ)


def _path_in(variable: str, default: str | Path) -> Path:
    return Path(os.path.expanduser(os.environ.get(variable) or default))


def _flattened(given: Options) -> Options:
    """Return options in obstore's spelling, with those that obstore and s3fs nest among them."""
    options = {name.lower(): value for name, value in {**given, **(given.get("config") or {})}.items()}
    options |= options.pop("client_kwargs", None) or {}
    if options.pop("anon", False) or options.get("token") == "anon":
        options |= {"skip_signature": True, "token": None}
    # A key that was read from a file often ends with a newline.
    return {
        name: str(value).strip() if type(value) in (int, float, str) else value
        for name, value in options.items()
        if value is not None and name != "config"
    }


def _above_the_environment(given: Options) -> Options:
    """Restate S3's options so that they win. obstore starts from all `AWS_*` variables, and would mix the two."""
    options = {name.removeprefix("aws_"): value for name, value in given.items()}
    options = {_S3FS_NAMES.get(name, name): value for name, value in options.items()}
    if endpoints := [options.pop(name) for name in ("endpoint_url_s3", "endpoint_url", "endpoint") if name in options]:
        options["aws_endpoint_url_s3"] = endpoints[0]
    if {"access_key_id", "secret_access_key"} <= options.keys():
        keys = _FixedKeys(*(options.pop(name, None) for name in _FixedKeys._fields))
        options = {"credential_provider": keys, "skip_signature": False, **options}
    return options


def _aws_identities(origin: str, options: Options) -> list[Options]:
    profile = options.pop("profile", None)
    if not profile and _has_variable("AWS_(ACCESS_KEY_ID|WEB_IDENTITY_TOKEN_FILE|SKIP_SIGNATURE)"):
        return [options]
    files = _path_in("AWS_SHARED_CREDENTIALS_FILE", "~/.aws/credentials"), _path_in("AWS_CONFIG_FILE", "~/.aws/config")
    if profile or any(map(os.path.isfile, files)) or _has_variable("AWS_(PROFILE|CONTAINER_CREDENTIALS_.*)"):
        return [_from_botocore(origin, options, profile)]
    # obstore itself ignores this variable.
    if os.environ.get("AWS_EC2_METADATA_DISABLED", "").lower() == "true":
        return [options | _UNSIGNED]
    return [options | _UNSIGNED, options]


def _from_botocore(origin: str, options: Options, profile: str | None) -> Options:
    """Return the options with what botocore finds: a profile, with its roles and single sign-on, or a container."""
    botocore = library("botocore.session")
    provider_of = library("obstore.auth.boto3").Boto3CredentialProvider
    try:
        session = botocore.Session(profile=profile)
        endpoint = session.get_scoped_config().get("endpoint_url")
        region = session.get_config_variable("region")
        # An expired login fails here, with its own advice.
        if credentials := session.get_credentials():
            credentials.get_frozen_credentials()
    except Exception as error:
        fix = "Check it with `aws sts get-caller-identity`"
        raise DataError(f"the AWS profile cannot be used: {redacted(error, options)}. {fix}") from None
    options = options | ({"credential_provider": provider_of(session, ttl=_KEYS_LAST)} if credentials else _UNSIGNED)
    if region and not any("region" in name for name in options) and "AWS_REGION" not in os.environ:
        options["region"] = region
    if endpoint and not endpoint_of(origin, options):
        options["endpoint"] = endpoint
    return options


def _google_identities(options: Options) -> list[Options]:
    usual = _path_in("APPDATA", "~/.config") / "gcloud" / "application_default_credentials.json"
    login_type = None
    with contextlib.suppress(OSError, ValueError, LookupError):
        login_type = json.loads(_path_in("GOOGLE_APPLICATION_CREDENTIALS", usual).read_bytes())["type"]
    if login_type not in (None, "service_account", "authorized_user"):
        return [_from_google_auth(options)]
    variables = "(GOOGLE_)?(SERVICE_ACCOUNT.*|APPLICATION_CREDENTIALS)|GOOGLE_(BEARER_TOKEN|SKIP_SIGNATURE)"
    return [options] if login_type or _has_variable(variables) else [options | _UNSIGNED_GOOGLE, options]


def _from_google_auth(options: Options) -> Options:
    """Return the options with a federated or impersonating login, which only Google's own library follows."""
    try:
        login, _ = library("google.auth").default(["https://www.googleapis.com/auth/devstorage.read_only"])
        return options | {"credential_provider": library("obstore.auth.google").GoogleCredentialProvider(login)}
    except Exception as error:
        fix = "Log in again or, for a public bucket, pass storage_options={'skip_signature': True}"
        raise DataError(f"the login of gcloud cannot be used: {redacted(error, options)}. {fix}") from None


def _azure_identities(options: Options) -> list[Options]:
    if _has_variable("AZURE_(STORAGE_)?(.*_KEY|.*TOKEN.*|CLIENT_.*|USE_.*|SKIP_SIGNATURE)"):
        return [options]
    if shutil.which("az") and os.path.isdir(_path_in("AZURE_CONFIG_DIR", "~/.azure")):
        return [options | _UNSIGNED, options | {"use_azure_cli": True}, options]
    return [options | _UNSIGNED, options]
