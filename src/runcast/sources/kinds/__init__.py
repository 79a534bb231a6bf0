"""Sources that are told from what the user gives as the model. Each file has a function `recognise`."""
