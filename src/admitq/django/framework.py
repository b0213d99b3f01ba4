"""Django's tasks framework: `django.tasks`, or the django-tasks package where the project uses that."""

import os
from typing import TYPE_CHECKING

import django
from django.conf import ENVIRONMENT_VARIABLE, settings


def _uses_the_package() -> bool:
    has_settings = settings.configured or ENVIRONMENT_VARIABLE in os.environ
    return django.VERSION < (6,) or (has_settings and "django_tasks" in settings.INSTALLED_APPS)


if TYPE_CHECKING or _uses_the_package():
    from django_tasks import signals, task_backends
    from django_tasks.backends.base import BaseTaskBackend
    from django_tasks.base import Task, TaskContext, TaskError, TaskResult, TaskResultStatus
    from django_tasks.exceptions import TaskResultDoesNotExist
    from django_tasks.utils import normalize_json
else:
    from django.tasks import signals, task_backends
    from django.tasks.backends.base import BaseTaskBackend
    from django.tasks.base import Task, TaskContext, TaskError, TaskResult, TaskResultStatus
    from django.tasks.exceptions import TaskResultDoesNotExist
    from django.utils.json import normalize_json

__all__ = [
    "BaseTaskBackend",
    "Task",
    "TaskContext",
    "TaskError",
    "TaskResult",
    "TaskResultDoesNotExist",
    "TaskResultStatus",
    "normalize_json",
    "signals",
    "task_backends",
]
