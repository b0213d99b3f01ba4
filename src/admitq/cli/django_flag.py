"""`admitq worker --django`."""

import os
from importlib.util import find_spec

from admitq.events.errors import InputError


def set_up_django() -> None:
    if find_spec("django") is None:
        raise InputError("--django needs Django: pip install 'admitq[django]'")
    if not (module := os.environ.get("DJANGO_SETTINGS_MODULE")):
        raise InputError("--django needs DJANGO_SETTINGS_MODULE, such as mysite.settings")
    from django.core.exceptions import ImproperlyConfigured

    from admitq.django.worker import set_up

    try:
        set_up()
    except (ImportError, ImproperlyConfigured) as error:
        raise InputError(f"--django cannot set Django up from {module}: {error}") from None
