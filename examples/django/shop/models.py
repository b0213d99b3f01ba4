from django.db import models


class Receipt(models.Model):
    tenant = models.SlugField()
    to = models.EmailField()
    began_at = models.DateTimeField()
    sent_at = models.DateTimeField(auto_now_add=True)
