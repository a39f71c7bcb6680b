"""Moving files: the storage protocols, the copy engine, the transfer queue and the rendezvous sessions."""
