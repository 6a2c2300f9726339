"""The evasion game of Froelich, Kisiel-Dorohinicki and Nawarecki: a plane evades a rocket that slows as it turns."""
