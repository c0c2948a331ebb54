"""What a vendor's compiler must offer, and a way to reach one that lives in another Python."""
