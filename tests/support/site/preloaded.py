"""It queries in the agent, as an app's `ready()` might."""

from django.db import connection

connection.ensure_connection()
agents_connection = connection.connection
