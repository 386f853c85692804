"""`cxrd init`: writes an initial configuration file."""

import json
import re
import shlex
from collections.abc import Sequence
from importlib import import_module
from importlib.resources import files
from pathlib import Path

from jinja2 import Environment, StrictUndefined
from pydantic import ValidationError

from cxrd.config import AllowedSender, DicomDestination, Hl7Config, load_config
from cxrd.config.http import generate_user
from cxrd_models.errors import SetupError

_PACS_OPTION_PATTERN = re.compile(r"(?P<ae_title>.+)@\[?(?P<host>[\w.:%-]+)]?:(?P<port>\d+)")
_HTTP_USER_NAME = "admin"


def write_initial_config(
    config_path: Path,
    *,
    bundle: Path | None,
    state_dir: Path | None,
    senders: Sequence[str],
    hl7_senders: Sequence[str],
    pacs: str | None,
    shadow: bool,
    with_http: bool,
) -> None:
    """Create `config_path` from the options of `cxrd init`, and print the next steps."""
    sender_entries = [_parse_sender_option(sender) for sender in senders]
    hl7_entries = [_parse_hl7_sender_option(sender) for sender in hl7_senders]
    hl7_addresses = sorted({address for _, address in hl7_entries})
    http_user, password = generate_user(_HTTP_USER_NAME) if with_http and _is_http_installed() else (None, None)
    text = _render_config(
        # A relative path in an option is relative to the working directory, but in the file to the file's directory.
        bundle=bundle.absolute() if bundle else "bundles/starter",
        state_dir=state_dir.absolute() if state_dir else "state",
        host=_select_listener_host([sender["address"] for sender in sender_entries]),
        senders=sender_entries,
        hl7_host=_select_listener_host(hl7_addresses),
        hl7_addresses=hl7_addresses,
        hl7_applications=sorted({application for application, _ in hl7_entries}),
        http_user=http_user,
        pacs=None if pacs is None else _parse_pacs_option(pacs),
        shadow=shadow,
    )
    _write_new_file(config_path, text)
    print(f"Wrote {config_path}. Next:")
    for step_number, step in enumerate(_list_next_steps(config_path), 1):
        print(f"  {step_number}. {step}")
    if password:
        print(f"The console's user is {_HTTP_USER_NAME}. Its password, which is not stored: {password}")


def _is_http_installed() -> bool:
    try:
        import_module("cxrd.web")
    except SetupError:
        return False
    return True


def _parse_sender_option(option: str) -> dict[str, str]:
    ae_title, _, address = option.rpartition("@")
    sender_entry = {"ae_title": ae_title, "address": address}
    try:
        AllowedSender.model_validate(sender_entry)
    except ValidationError:
        raise SetupError(
            f"--sender {option!r} needs an AE title of 1 to 16 characters and an IP address, as in XRAY1@192.0.2.21"
        ) from None
    return sender_entry


def _parse_hl7_sender_option(option: str) -> tuple[str, str]:
    application, _, address = option.rpartition("@")
    try:
        Hl7Config.model_validate({"applications": [application], "addresses": [address]})
    except ValidationError:
        raise SetupError(
            f"--hl7-sender {option!r} needs the sending application (MSH-3.1) and an IP address, as in RIS@192.0.2.30"
        ) from None
    return application, address


def _parse_pacs_option(option: str) -> DicomDestination:
    match = _PACS_OPTION_PATTERN.fullmatch(option)
    fields = match.groupdict() if match else {}
    try:
        return DicomDestination.model_validate({"name": "pacs"} | fields)
    except ValidationError:
        raise SetupError(
            f"--pacs {option!r} needs an AE title of 1 to 16 characters, a host and a port, as in PACS@192.0.2.10:104"
        ) from None


def _select_listener_host(sender_addresses: Sequence[str]) -> str:
    if not sender_addresses:
        return "127.0.0.1"
    has_ipv6_sender = any(":" in address for address in sender_addresses)
    return "::" if has_ipv6_sender else "0.0.0.0"


def _render_config(**context: object) -> str:
    environment = Environment(trim_blocks=True, keep_trailing_newline=True, undefined=StrictUndefined)
    environment.filters["to_toml_string"] = _to_toml_string
    template_text = files(__name__).joinpath("cxrd.toml.jinja").read_text(encoding="utf-8")
    return environment.from_string(template_text).render(context)


def _to_toml_string(value: object) -> str:
    text = str(value)
    if not text.isprintable():
        raise SetupError(f"{text!r} contains an unprintable character; choose another name")
    return json.dumps(text, ensure_ascii=False)  # For printable text, a JSON string is also a TOML string.


def _write_new_file(path: Path, text: str) -> None:
    try:
        if not path.parent.exists():
            path.parent.mkdir(parents=True)
        path.touch(exist_ok=False)
    except FileExistsError:
        raise SetupError(f"{path} already exists; edit it, or name a new file with --config") from None
    except OSError as error:
        raise SetupError(f"cannot write {path}: {error.strerror}; name another file with --config") from None
    try:
        path.write_text(text, encoding="utf-8")
    except OSError:
        path.unlink()  # Otherwise the next attempt would refuse to overwrite the partial file.
        raise


def _list_next_steps(config_path: Path) -> list[str]:
    config = load_config(config_path)
    listener = config.listener
    config_option = f"--config {shlex.quote(str(config_path))}"
    steps = []
    if not config.bundle.is_dir():
        bundle_argument = shlex.quote(str(config.bundle))
        steps.append(f"Export the bundle, or copy one there: cxrd export starter --out {bundle_argument}")
    if not listener.senders:
        steps.append("In the file, list your modalities and set `host`. Until then no other machine can send.")
    if not config.destinations and not config.shadow:
        steps.append("In the file, add your PACS under [[destinations]].")
    if not config.hl7:
        steps.append("For findings by HL7, uncomment [hl7] and list your reporting systems in `applications`.")
    return [
        *steps,
        f"On the modalities and the PACS, register this machine as {listener.ae_title}, port {listener.port}.",
        f"Check it: cxrd doctor {config_option}",
        f"Start it: cxrd serve {config_option}",
    ]
