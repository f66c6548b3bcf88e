"""From a Spec to a Program to a Timetable: pure functions that know no device."""
