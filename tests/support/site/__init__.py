"""A Django project, on whichever tasks framework its Django has."""
