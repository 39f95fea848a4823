"""Side-scan sonar physics: geometry, simulation, signal processing and object measurement."""
