import os

INSTALLED_APPS = ["admitq.django"]
LOGGING_CONFIG = None
DATABASES = {"default": {"ENGINE": "django.db.backends.sqlite3", "NAME": os.environ.get("SITE_DATABASE")}}
TASKS = {"default": {"BACKEND": "admitq.django.Backend", "QUEUES": ["default", "mail"]}}
