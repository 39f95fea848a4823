# The defaults in settings.py are sized for two CPU cores, so this preset changes nothing.
