"""Every ComfyUI internal that we patch or depend on, and every difference between its versions."""
