"""What every part of gpuyard means by a device, a request and a state. No sockets, no clock."""
