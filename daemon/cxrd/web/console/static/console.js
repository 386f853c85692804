// The entry point. Each initialiser does nothing on a page that lacks its elements.
import { initialiseFindings } from "./findings.js";
import { initialiseLabelForms } from "./labels.js";
import { initialiseNavigation } from "./navigation.js";
import { startPolling } from "./refresh.js";
import { initialiseShortcuts } from "./shortcuts.js";
import { initialiseViewer } from "./viewer.js";

initialiseFindings();
initialiseLabelForms();
initialiseNavigation();
initialiseShortcuts();
startPolling();
initialiseViewer();
