model Room "An office with an electric heater and a ventilation fan"
  type Fan = enumeration(off, low, high);

  parameter Real capacity(unit = "J/K", min = 1e5) = 2e6 "Heat capacity of the room";
  parameter Real conductance(unit = "W/K", min = 0) = 80 "Heat loss through the walls";
  parameter Real initial_temperature(unit = "degC") = 17 "Room temperature at the start";
  parameter Integer people(min = 0, max = 10) = 3 "Number of people while the room is occupied";

  input Real heating(unit = "kW", min = 0, max = 4, start = 1.5) "Heater power";
  input Fan fan(start = Fan.low) "Fan speed";
  input Real outside(unit = "degC", start = 5) "Outside temperature";
  input Boolean occupied(start = true) "Whether the room is in use";

  output Real temperature(unit = "degC") "Room temperature";
  output Real co2(start = 420, fixed = true) "Carbon dioxide concentration, in ppm";
  output Real energy(unit = "kW.h", start = 0, fixed = true) "Energy used by the heater";
protected
  constant Real volume(unit = "m3") = 100;
  Real air_flow(unit = "m3/s") = if fan == Fan.high then 0.06 elseif fan == Fan.low then 0.02 else 0.003;
  Real present = if occupied then people else 0;
initial equation
  temperature = initial_temperature;
equation
  capacity * der(temperature) = 1000 * heating + 100 * present - (conductance + 1200 * air_flow) * (temperature - outside);
  volume * der(co2) = 5 * present - air_flow * (co2 - 420);
  der(energy) = heating / 3600;
  assert(temperature > -50 and temperature < 100, "The temperature is outside the range of the model");
end Room;
