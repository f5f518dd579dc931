"""Works out what the page shows on each node. The scripts in web/ only draw it."""
