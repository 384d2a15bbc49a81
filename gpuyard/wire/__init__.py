"""How the parts find, trust and talk to each other: ZeroMQ with CURVE, carrying MessagePack."""
