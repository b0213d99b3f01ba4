"""The entry for INSTALLED_APPS, whose label would otherwise be "django"."""

from django.apps import AppConfig


class AdmitqConfig(AppConfig):
    name = "admitq.django"
    label = verbose_name = "admitq"
