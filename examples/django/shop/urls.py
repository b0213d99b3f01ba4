from django.http import JsonResponse
from django.urls import path
from django.views.decorators.http import require_GET, require_POST

from admitq.django import with_options
from shop.tasks import send_receipt

try:
    from django.tasks.exceptions import TaskResultDoesNotExist
except ImportError:  # before Django 6
    from django_tasks.exceptions import TaskResultDoesNotExist


@require_POST
def send(request, tenant):
    if not (to := request.POST.get("to")):
        return JsonResponse({"error": "give the address as `to`"}, status=400)
    result = with_options(send_receipt, limits=[f"tenant/{tenant}"]).enqueue(tenant, to)
    return JsonResponse({"id": result.id}, status=202)


@require_GET
def look(request, result_id):
    try:
        result = send_receipt.get_result(result_id)
    except TaskResultDoesNotExist as error:
        return JsonResponse({"error": str(error)}, status=404)
    receipt = result.return_value if result.status == "SUCCESSFUL" else None
    return JsonResponse({"status": result.status, "attempts": result.attempts, "receipt": receipt})


urlpatterns = [path("tenants/<slug:tenant>/receipts", send), path("receipts/<result_id>", look)]
