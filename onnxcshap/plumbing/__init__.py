"""What any program needs: arrays on either device, safe writes, progress and plug-ins."""
