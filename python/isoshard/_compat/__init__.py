"""What depends on torch's private names, or stands in for torch's own."""
