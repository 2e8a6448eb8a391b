"""The dual's own boxes from columns that go forward, where those are fewer than the rows."""
