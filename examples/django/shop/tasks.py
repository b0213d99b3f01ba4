import time

from django.db.models import Count
from django.utils import timezone
from rq import Retry

from admitq.django import with_options
from shop.models import Receipt

try:
    from django.tasks import task
except ImportError:  # before Django 6
    from django_tasks import task


@with_options(retry=Retry(2), job_timeout=30)
@task(queue_name="mail")
def send_receipt(tenant, to):
    began_at = timezone.now()
    time.sleep(0.3)  # in place of the call to the mail service
    return Receipt.objects.create(tenant=tenant, to=to, began_at=began_at).pk


def tally():
    """pool.toml runs it on a schedule. That takes a plain function."""
    return dict(Receipt.objects.values_list("tenant").annotate(Count("pk")))
