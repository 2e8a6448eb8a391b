"""The sweep that finds the intermediate boxes, and the screens that spare it rows."""
