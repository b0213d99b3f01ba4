from pathlib import Path

DEBUG = True
SECRET_KEY = "only for this example"
TIME_ZONE = "UTC"  # Django sets the zone of its process, and so of the worker's log
ROOT_URLCONF = "shop.urls"
INSTALLED_APPS = ["admitq.django", "shop"]
DEFAULT_AUTO_FIELD = "django.db.models.BigAutoField"
DATABASES = {
    "default": {"ENGINE": "django.db.backends.sqlite3", "NAME": Path(__file__).parents[1] / "shop.db"}
}

# It finds the pool by ADMITQ_URL, and else on localhost.
TASKS = {"default": {"BACKEND": "admitq.django.Backend", "QUEUES": ["default", "mail"]}}
