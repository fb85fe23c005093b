"""The gRPC edge: who may call, what each call does, and how a replica starts and stops."""
