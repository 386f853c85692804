import com.pixelmed.validate.DicomSRValidator;
import java.lang.reflect.Field;
import java.util.Scanner;
import javax.xml.transform.Source;
import javax.xml.transform.Transformer;
import javax.xml.transform.URIResolver;

/** Validates each file named on standard input, so that PixelMed compiles its stylesheets once for many files. */
public class PixelMedServer {
    public static void main(String[] arguments) throws Exception {
        DicomSRValidator validator = new DicomSRValidator();
        enableDocumentCache(validator);
        boolean describe = false, matchCase = true, checkAmbiguousTemplate = false;
        boolean checkContentItemOrder = true, checkTemplateId = true;
        Scanner input = new Scanner(System.in);
        while (input.hasNextLine()) {
            try {
                System.out.println(validator.validate(
                    input.nextLine(), describe, matchCase, checkAmbiguousTemplate, checkContentItemOrder, checkTemplateId));
            } catch (Exception error) {
                System.out.println(error);
            }
            System.out.println("END OF FILE");
        }
    }

    /**
     * The JDK caches the documents that a stylesheet loads by their system IDs, which PixelMed does not set. Without
     * one, the context groups are parsed again for each code that is checked.
     */
    private static void enableDocumentCache(DicomSRValidator validator) throws ReflectiveOperationException {
        Field field = DicomSRValidator.class.getDeclaredField("transformerPass1");
        field.setAccessible(true);
        Transformer transformer = (Transformer) field.get(validator);
        URIResolver resolver = transformer.getURIResolver();
        transformer.setURIResolver((href, base) -> {
            Source source = resolver.resolve(href, base);
            source.setSystemId(href);
            return source;
        });
    }
}
