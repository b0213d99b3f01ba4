from django.db import migrations, models


class Migration(migrations.Migration):
    initial = True

    dependencies = ()

    operations = (
        migrations.CreateModel(
            name="Receipt",
            fields=[
                (
                    "id",
                    models.BigAutoField(
                        auto_created=True, primary_key=True, serialize=False, verbose_name="ID"
                    ),
                ),
                ("tenant", models.SlugField()),
                ("to", models.EmailField(max_length=254)),
                ("began_at", models.DateTimeField()),
                ("sent_at", models.DateTimeField(auto_now_add=True)),
            ],
        ),
    )
